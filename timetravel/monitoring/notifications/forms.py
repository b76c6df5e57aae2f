"""What the buttons of the Deliveries page send."""

from django import forms

from timetravel.forms import Form


class DeliveryButtonForm(Form):
    view = forms.CharField(required=False)  # the list to go back to
    endpoint = forms.CharField(required=False, strip=False)
