# data.path is a file, folder, glob or URL of Megatron .bin/.idx pairs or .npy arrays.
kind: tokens
