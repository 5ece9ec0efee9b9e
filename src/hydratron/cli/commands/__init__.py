"""The commands other than `train`. Each imports what it needs when it runs."""
