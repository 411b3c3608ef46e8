import secrets

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management.base import BaseCommand


class Command(BaseCommand):
    help = "Make the example's admin account, with a random password, and print that."

    def handle(self, *args, **options):
        file = settings.PASSWORD_FILE
        if not file.exists():
            file.touch(mode=0o600)
            file.write_text(secrets.token_urlsafe(12))
        password, rights = file.read_text(), {"is_staff": True, "is_superuser": True}
        user, _ = User.objects.get_or_create(username="demo", defaults=rights)
        if not user.check_password(password):  # Setting it again would end the sessions.
            user.set_password(password)
            user.save()
        self.stdout.write(f"Log in to the admin as demo, with the password {password}")
