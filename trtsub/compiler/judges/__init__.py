"""Each judge looks at a Candidate, and returns the Decisions that would mend it, or none."""
