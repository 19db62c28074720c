import settings


def rate_at(epoch):
    return settings.RATE / (1 + epoch)
