"""Agents made of other agents. Each file holds one kind of control flow, and nothing else."""
