"""What belongs to the whole process: threads, seeds, Ctrl-C and the progress bar."""
