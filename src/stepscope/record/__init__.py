"""The recording side: what runs inside a training job, and must never harm it."""
