"""Copy a ticket for install.sh, unless the node would refuse it: SOURCE TARGET DATA_DIR."""

import sys
from pathlib import Path

from pulsenet._errors import PulsenetError
from pulsenet._format import limits
from pulsenet._format.ticket import decode_ticket, encode_ticket
from pulsenet._os import files
from pulsenet._store import home

source, target, data_dir = map(Path, sys.argv[1:])
try:
    with files.explained():
        ticket = decode_ticket(files.read_text(source, 4 * limits.TICKET_LENGTH))
        home.peer_identity(data_dir, ticket)
        files.write_file(target, f"{encode_ticket(ticket)}\n".encode(), mode=0o600)
except PulsenetError as error:
    sys.exit(f"Error: {error}")
