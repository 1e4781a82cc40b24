"""Ways to propose drafts, all behind `protocol.Drafter`."""
