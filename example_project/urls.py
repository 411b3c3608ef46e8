from django.contrib import admin
from django.contrib.staticfiles.urls import staticfiles_urlpatterns
from django.urls import path

from .demo import views

urlpatterns = [
    path("", views.home, name="home"),
    path("results/", views.results, name="results"),
    path("export/<int:work_id>/", views.export, name="export"),
    path("admin/", admin.site.urls),
    *staticfiles_urlpatterns(),
]
