"""Equivalent models and helpers for django-tenants and for django-multitenant."""

from django.conf import settings
from django.db import connection, models

if "django_tenants" in settings.INSTALLED_APPS:
    from django_tenants.models import DomainMixin, TenantMixin

    class Customer(TenantMixin):
        auto_create_schema = False

    class Domain(DomainMixin):
        pass

    class Secret(models.Model):
        owner = models.TextField()

    def activate_tenant(name):
        connection.set_tenant(Customer.objects.get(schema_name=name))

    def create_tenants(names):
        with connection.schema_editor() as editor:
            for model in (Customer, Domain, Secret):
                editor.create_model(model)
        Secret.objects.create(owner="public")
        for name in names:
            customer = Customer.objects.create(schema_name=name)
            Domain.objects.create(domain=f"{name}.test", tenant=customer)
            with connection.cursor() as cursor:
                cursor.execute(f"CREATE SCHEMA {name}")
                cursor.execute(
                    f"CREATE TABLE {name}.tenants_secret AS SELECT 1 AS id, '{name}' AS owner"
                )

else:
    from django_multitenant.models import TenantModel
    from django_multitenant.utils import set_current_tenant, unset_current_tenant

    class Customer(TenantModel):
        name = models.TextField()

        class TenantMeta:
            tenant_field_name = "id"

    class Secret(TenantModel):
        customer = models.ForeignKey(Customer, models.CASCADE)
        owner = models.TextField()

        class TenantMeta:
            tenant_field_name = "customer_id"

    def activate_tenant(name):
        unset_current_tenant()
        set_current_tenant(Customer.objects.filter(name=name).first())

    def create_tenants(names):
        with connection.schema_editor() as editor:
            for model in (Customer, Secret):
                editor.create_model(model)
        for name in names:
            Secret.objects.create(customer=Customer.objects.create(name=name), owner=name)

    def create_tenant_middleware(get_response):
        def handle_request(request):
            activate_tenant(request.get_host().removesuffix(".test"))
            try:
                return get_response(request)
            finally:
                unset_current_tenant()

        return handle_request
