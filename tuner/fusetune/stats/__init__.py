"""Confidence intervals, stopping rules and a round's winner: numbers in, numbers out."""
