from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Controls",
            fields=[
                ("id", models.SmallIntegerField(primary_key=True, serialize=False)),
                ("paused", models.BooleanField(default=False)),
                ("paused_presets", models.TextField(default="[]")),
                ("gate", models.TextField(null=True)),
            ],
            options={
                "db_table": "ordoq_controls",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Lease",
            fields=[
                ("owner", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("host", models.CharField(default="", max_length=64)),
                ("expires_at", models.FloatField()),
                ("has_news", models.BooleanField(default=False)),
                ("unconfirmed_from", models.FloatField(null=True)),
            ],
            options={
                "db_table": "ordoq_lease",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Schedule",
            fields=[
                ("task", models.CharField(max_length=255, primary_key=True, serialize=False)),
                ("timetable", models.CharField(max_length=255)),
                ("cursor", models.FloatField()),
                ("last_job_id", models.CharField(default="", max_length=64)),
                ("last_fired_at", models.FloatField(null=True)),
            ],
            options={
                "db_table": "ordoq_schedule",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Turn",
            fields=[
                ("preset_hash", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("due_at", models.BigIntegerField(default=0)),
            ],
            options={
                "db_table": "ordoq_turn",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="StoredJob",
            fields=[
                ("id", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("version", models.PositiveSmallIntegerField()),
                ("task", models.CharField(max_length=255)),
                ("preset", models.CharField(max_length=255)),
                ("dedicated", models.BooleanField(default=False)),
                ("payload", models.TextField()),
                ("state", models.CharField(max_length=10)),
                ("owner", models.CharField(default="", max_length=32)),
                ("priority", models.SmallIntegerField()),
                ("locked", models.BooleanField(default=False)),
                ("attempts", models.IntegerField(default=0)),
                ("deferrals", models.IntegerField(default=0)),
                ("retries", models.IntegerField(default=0)),
                ("has_on_failure", models.BooleanField(default=False)),
                ("name", models.CharField(max_length=200, null=True)),
                ("name_hash", models.CharField(db_index=True, max_length=64, null=True)),
                ("unique_name_hash", models.CharField(max_length=64, null=True, unique=True)),
                ("replaces_at", models.FloatField(null=True)),
                ("saved_at", models.FloatField()),
                ("due_at", models.FloatField()),
                ("available_at", models.FloatField()),
                ("started_at", models.FloatField(null=True)),
                ("ended_at", models.FloatField(null=True)),
                ("errors", models.TextField(default="[]")),
                ("result", models.TextField(null=True)),
            ],
            options={
                "verbose_name": "job",
                "db_table": "ordoq_job",
                "default_permissions": ("view", "change", "delete"),
                "indexes": [
                    models.Index(
                        fields=["owner", "state", "dedicated", "available_at"], name="ordoq_by_age"
                    ),
                    models.Index(
                        fields=["owner", "state", "dedicated", "priority", "available_at"],
                        name="ordoq_by_priority",
                    ),
                    models.Index(
                        fields=["state", "ended_at", "due_at", "task", "preset"],
                        name="ordoq_by_end",
                    ),
                ],
            },
        ),
    ]
