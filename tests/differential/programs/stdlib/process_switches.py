"""Decimal precision, a CSV dialect, a MIME type, the time zone and the umask are set once, at the top."""

import csv
import decimal
import mimetypes
import os
import tempfile
import time

import coexist

decimal.getcontext().prec = 6
csv.register_dialect("pipes", delimiter="|", lineterminator="\n")
csv.field_size_limit(1 << 20)
mimetypes.add_type("application/x-weights", ".weights")
os.environ["TZ"] = "JST-9"
time.tzset()
os.umask(0o077)
tempfile.tempdir = os.getcwd()


@coexist.task
def report(name):
    with open(name, "w") as file:
        csv.writer(file, "pipes").writerow([decimal.Decimal(1) / 7, mimetypes.guess_type("a.weights")[0]])
    return time.localtime(0).tm_hour, oct(os.stat(name).st_mode), csv.field_size_limit(), tempfile.gettempdir()


def main():
    report("six.csv")
    with decimal.localcontext(prec=3):
        report("three.csv")


if __name__ == "__main__":
    main()
