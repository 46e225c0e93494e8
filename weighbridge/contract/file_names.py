"""The names of the files that Weighbridge adds to a published checkpoint."""

REPORT_NAME = "weighbridge-report.json"
MANIFEST_NAME = "weighbridge-manifest.json"
CARD_NAME = "README.md"
ADAPTER_CARD_NAME = "README.adapter.md"
