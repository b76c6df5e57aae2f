"""The filter of the Deliveries page."""

from django_filters import ChoiceFilter, FilterSet

from timetravel.models import Delivery
from timetravel.models.notifications import DeliveryQuerySet

VIEWS = ("all", "failing", "sent")


class DeliveryFilter(FilterSet):
    view = ChoiceFilter(choices=[(name, name) for name in VIEWS], method="by_view")

    def by_view(self, rows: DeliveryQuerySet, name: str, view: str) -> DeliveryQuerySet:
        if view == "sent":
            return rows.filter(status=Delivery.Status.SENT)
        return rows.failing() if view == "failing" else rows
