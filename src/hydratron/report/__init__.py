"""The HTML report.

history    metrics.jsonl -> thinned curves and exact totals
runs       folders -> runs, each with its history and config
advice     a run's totals -> where the time went, and what to try
figures    the views -> plotly figures
page       all of it -> one file
"""
