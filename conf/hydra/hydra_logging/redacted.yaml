# Hydra's default, less any credentials in URLs.
defaults:
  - default

formatters:
  simple:
    class: hydratron.training.reporting.RedactingFormatter
