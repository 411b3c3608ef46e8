import uuid

from django.contrib.contenttypes.fields import GenericForeignKey, GenericRelation
from django.contrib.contenttypes.models import ContentType
from django.db import models
from django.db.models import F
from django.utils.functional import cached_property


class Size:
    """A value that only `SizeField` can serialize."""

    def __init__(self, text):
        self.text = text

    def __eq__(self, other):
        return isinstance(other, Size) and other.text == self.text

    def __repr__(self):
        return f"Size({self.text!r})"

    def __str__(self):
        return self.text


class SizeField(models.CharField):
    def from_db_value(self, value, expression, connection):
        return self.to_python(value)

    def to_python(self, value):
        return value if value is None or isinstance(value, Size) else Size(value)

    def get_prep_value(self, value):
        return None if value is None else str(value)


class Vendor(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    name = models.CharField(max_length=50)


class Tag(models.Model):
    code = models.CharField(primary_key=True, max_length=20)
    is_public = models.BooleanField(default=True)


class Note(models.Model):
    content_type = models.ForeignKey(ContentType, models.CASCADE)
    object_id = models.IntegerField()
    subject = GenericForeignKey()
    text = models.TextField()


class Product(models.Model):
    class Status(models.TextChoices):
        DRAFT = "draft"
        LIVE = "live"

    vendor = models.ForeignKey(Vendor, models.CASCADE, related_name="products")
    parent = models.ForeignKey("self", models.CASCADE, null=True, related_name="variants")
    tags = models.ManyToManyField(Tag, related_name="products")
    notes = GenericRelation(Note)

    status = models.CharField(max_length=10, choices=Status, default=Status.DRAFT)
    title = models.CharField(max_length=50, default="")
    description = models.TextField(default="")
    slug = models.SlugField(default="")
    contact = models.EmailField(default="")
    homepage = models.URLField(default="")
    server = models.GenericIPAddressField(null=True)
    manual_path = models.FilePathField(path="/", null=True)
    stock = models.IntegerField(default=0)
    barcode = models.BigIntegerField(default=0)
    rank = models.PositiveSmallIntegerField(db_default=7)
    weight = models.FloatField(null=True)
    price = models.DecimalField(max_digits=8, decimal_places=2, null=True)
    is_featured = models.BooleanField(null=True)
    released_on = models.DateField(null=True)
    updated_at = models.DateTimeField(null=True)
    opens_at = models.TimeField(null=True)
    warranty = models.DurationField(null=True)
    external_id = models.UUIDField(null=True)
    checksum = models.BinaryField(null=True)
    details = models.JSONField(default=dict)
    photo = models.FileField(blank=True)
    size = SizeField(max_length=10, null=True)
    double_stock = models.GeneratedField(
        expression=F("stock") * 2, output_field=models.BigIntegerField(), db_persist=True
    )

    @cached_property
    def is_live(self):
        return self.status == "live"


class Book(Product):
    page_count = models.IntegerField(default=1)


class FeaturedProduct(Product):
    class Meta:
        proxy = True


class Listing(models.Model):
    product = models.OneToOneField(Product, models.CASCADE, primary_key=True)
    headline = models.CharField(max_length=50)


class StockLevel(models.Model):
    pk = models.CompositePrimaryKey("product_id", "counted_on")
    product = models.ForeignKey(Product, models.CASCADE, related_name="stock_levels")
    counted_on = models.DateField()
    quantity = models.IntegerField()
