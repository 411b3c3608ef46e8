"""Creates the catalog's tables and rows, and lists the ways of loading its instances."""

import datetime
import uuid
from decimal import Decimal

from django.apps import apps
from django.contrib.contenttypes.models import ContentType
from django.db.models import Count, Prefetch, Value
from hypothesis import strategies as st

from tests.catalog.models import (
    Book,
    FeaturedProduct,
    Listing,
    Note,
    Product,
    Size,
    StockLevel,
    Tag,
    Vendor,
)

FIELD_VALUES = {
    "status": st.sampled_from([Product.Status.LIVE, "live"]),
    "title": st.text(max_size=20),
    "description": st.text(),
    "slug": st.just("a-b"),
    "contact": st.just("a@example.com"),
    "homepage": st.just("https://example.com/"),
    "server": st.sampled_from([None, "::1"]),
    "manual_path": st.just("/manual.pdf"),
    "stock": st.integers(),
    "barcode": st.integers(),
    "rank": st.integers(),
    "weight": st.floats(),
    "price": st.decimals(allow_nan=False, allow_infinity=False) | st.just("1.5"),
    "is_featured": st.none() | st.booleans(),
    "released_on": st.dates(),
    "updated_at": st.datetimes(timezones=st.just(datetime.UTC)),
    "opens_at": st.times(),
    "warranty": st.timedeltas(),
    "external_id": st.uuids(),
    "checksum": st.binary(),
    "details": st.dictionaries(st.text(), st.lists(st.integers())),
    "photo": st.just("photos/other.png"),
    "size": st.just(Size("XL")),
}


def create_catalog(connection):
    ContentType.objects.clear_cache()
    with connection.schema_editor() as editor:
        for model in (ContentType, *apps.get_app_config("catalog").get_models()):
            if not model._meta.proxy:
                editor.create_model(model)
    vendor = Vendor.objects.create(id=uuid.UUID(int=1), name="Acme")
    product = Product.objects.create(
        vendor=vendor,
        title="Lamp",
        description="A confidential description",
        server="10.0.0.1",
        stock=3,
        weight=0.1,
        price=Decimal("9.90"),
        is_featured=True,
        released_on=datetime.date(2020, 2, 29),
        updated_at=datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC),
        opens_at=datetime.time(9, 30),
        warranty=datetime.timedelta(days=2, microseconds=1),
        external_id=uuid.UUID(int=2),
        checksum=b"\0\xff",
        details={"colors": ["red"]},
        photo="photos/lamp.png",
        size=Size("M"),
    )
    Book.objects.create(vendor=vendor, parent=product, title="Manual", page_count=12)
    product.tags.add(Tag.objects.create(code="new"), Tag.objects.create(code="x", is_public=False))
    Note.objects.create(subject=product, text="Fragile")
    Listing.objects.create(product=product, headline="Bright")
    for day in (1, 2):
        StockLevel.objects.create(product=product, counted_on=f"2020-01-0{day}", quantity=day)
    return Product.objects.get(pk=product.pk)


def get_public_tags(**options):
    return Prefetch("tags", Tag.objects.filter(is_public=True), **options)


def fetch_product(queryset=Product.objects):
    return queryset.get(title="Lamp")


INSTANCE_LOADERS = {
    "plain": fetch_product,
    "proxy": lambda: fetch_product(FeaturedProduct.objects),
    "child": lambda: Book.objects.select_related("vendor", "parent__vendor").get(),
    "annotated": lambda: fetch_product(Product.objects.annotate(n=Count("tags"), x=Value("x"))),
    "reverse one-to-one": lambda: fetch_product(Product.objects.select_related("listing", "book")),
    "filtered prefetch": lambda: fetch_product(Product.objects.prefetch_related(get_public_tags())),
    "prefetch to attribute": lambda: fetch_product(
        Product.objects.prefetch_related(get_public_tags(to_attr="public_tags"))
    ),
    "nested prefetch": lambda: Vendor.objects.prefetch_related(
        "products__tags", "products__variants", "products__notes", "products__stock_levels"
    ).get(),
    "reverse many-to-many": lambda: Tag.objects.prefetch_related("products").get(code="new"),
    "generic foreign key": lambda: Note.objects.prefetch_related("subject").get(),
    "one-to-one key": lambda: Listing.objects.select_related("product").get(),
    "composite key": lambda: StockLevel.objects.select_related("product").get(quantity=1),
    "unsaved": lambda: Product(vendor=Vendor(name="New"), title="Draft", rank=1),
}
