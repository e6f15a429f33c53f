"""The programs that rules may be tuned on. A score on these is not a held-out score."""
