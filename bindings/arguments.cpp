#include "communicator.h"
