from django.db import migrations, models


class Migration(migrations.Migration):
    """The column is nullable, so the previous release can insert."""

    dependencies = [("ordoq_django", "0002_schedule_state_and_job_metadata")]

    operations = [
        migrations.AddField("storedjob", "load_error", models.CharField(max_length=255, null=True)),
    ]
