"""Simulated sites, which one data owner runs on tables of their own."""
