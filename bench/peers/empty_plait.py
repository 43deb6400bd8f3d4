"""A job whose ranks meet and leave."""

import plait as flow

flow.comm.barrier()
