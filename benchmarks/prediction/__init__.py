"""Fit the constants of the time model to public measurements, and check it on those left out of the fit."""
