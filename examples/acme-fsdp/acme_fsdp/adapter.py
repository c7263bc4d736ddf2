from fsdp_conformance import FSDP2Adapter


class AcmeAdapter(FSDP2Adapter):
    libraries = ("acme-fsdp", "torch")
    api_modules = ("acme_fsdp",)
