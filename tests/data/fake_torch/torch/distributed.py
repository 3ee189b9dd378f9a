"""A world of one rank."""


def get_world_size():
    return 1


def get_rank(*_arguments):
    return 0


init_process_group = destroy_process_group = all_reduce = get_rank
