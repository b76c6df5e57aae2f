"""What leaves for others: notifications for people, and the feed and webhooks for applications."""
