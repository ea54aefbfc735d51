/* The name that IBM's systems give to cpic.h. */
#include "cpic.h"
