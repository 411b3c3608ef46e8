from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("demo", "0001_initial")]

    operations = [
        migrations.DeleteModel(name="Activity"),
        migrations.CreateModel(
            name="Work",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("card", models.CharField(max_length=20)),
                ("token", models.CharField(max_length=64)),
                ("job_id", models.CharField(blank=True, max_length=64)),
                ("status", models.TextField(default="Waiting")),
                ("count", models.IntegerField(default=0)),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("card", "token"), name="once_a_form")
                ]
            },
        ),
    ]
