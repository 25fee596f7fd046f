"""A station's state directory: `seq`, the journal, the image archive and the audit trail."""
