"""Simulated sites: one data owner runs every site, on tables that the owner already has."""
