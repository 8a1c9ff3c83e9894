"""Turning what the checks found into constraints on the next plan. See docs/repair.md."""
