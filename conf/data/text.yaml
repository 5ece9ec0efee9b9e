# data.path is a file, folder, glob or URL of txt, JSONL, JSON or Parquet, compressed or not.
kind: text
