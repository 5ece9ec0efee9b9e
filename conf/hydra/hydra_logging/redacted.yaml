# Hydra's default, less any credentials in URLs, and less the chatter of other libraries.
defaults:
  - default

formatters:
  simple:
    class: hydratron.launch.failures.RedactingFormatter
root:
  level: WARNING
loggers:
  hydra:
    level: INFO
  hydra_plugins:
    level: INFO
