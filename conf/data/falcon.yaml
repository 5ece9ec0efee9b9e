# data.path is the meta JSON that lists the shards. Its last file is the validation set.
kind: falcon
