"""The steps of an image's build, as the guest agent does them on a disk that it does not run on."""
