"""KV blocks that outlive a plan: a stage's own, the copies of others', and their transfer."""
