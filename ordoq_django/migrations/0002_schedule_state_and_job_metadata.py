from django.db import migrations, models


class Migration(migrations.Migration):
    """Each column is nullable or has a database default, so the previous release can insert."""

    dependencies = [("ordoq_django", "0001_initial")]

    operations = [
        migrations.AddField("storedjob", "original_priority", models.SmallIntegerField(null=True)),
        migrations.AddField("storedjob", "task_metadata", models.TextField(null=True)),
        migrations.AddField("schedule", "timezone", models.CharField(max_length=255, null=True)),
        migrations.AddField("schedule", "removed", models.BooleanField(db_default=False)),
        migrations.AddField("schedule", "executing_until", models.FloatField(null=True)),
    ]
