"""Device checks, health checks and drift detection."""
