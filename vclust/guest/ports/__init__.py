"""Forwarded ports: many connections within the streams of one command, `vclust:relay`."""
