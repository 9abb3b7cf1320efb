import subprocess


def self_signed(folder):
    """The `tls` key of a cluster on 127.0.0.1, whose one certificate is its own authority."""
    cert, key = folder / "cert.pem", folder / "key.pem"
    flags = "-x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", "req", *flags.split(), "-keyout", key, "-out", cert]
    subprocess.run(command, check=True, capture_output=True)
    return {"cert": cert, "key": key, "ca": cert}
