"""Acting on a live thread outside a review: retry, continue, edit, roll back, adopt, recover."""
