# data.path is a file, folder, glob or URL of conversations in JSONL, JSON or Parquet, compressed or not.
kind: chat
