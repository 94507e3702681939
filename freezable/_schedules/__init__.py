"""Stages, and what the callbacks for other libraries' trainers share."""
