"""Model-labelled programs, written after the thresholds were fixed and without sight of the rules.

Tuning a rule on these programs ends their use as a held-out score.
"""
