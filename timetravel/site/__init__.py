"""timetravel as a Django project of its own: settings, WSGI, the server and the script."""
