"""Barriers and exchange between the hosts of one job."""
