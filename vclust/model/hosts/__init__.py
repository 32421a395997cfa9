"""What a job gets of its hosts: which ranks run where, and on which cores."""
