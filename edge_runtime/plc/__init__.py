"""Bridges between a station and a PLC or an MQTT broker. docs/plc.md is their manual."""
