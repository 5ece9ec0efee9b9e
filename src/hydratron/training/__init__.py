"""From a command line to trained weights: launching ranks, building a run, and the step loop."""
