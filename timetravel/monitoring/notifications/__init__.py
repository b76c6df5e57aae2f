"""What is sent out: notifications for people, and the feed and webhooks for applications."""
