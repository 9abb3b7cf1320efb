"""The coordinator: it fetches the model, plans the pipeline, and schedules every step."""
