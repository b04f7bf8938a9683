#ifndef BEVEL_CLI_CEILINGS_H
#define BEVEL_CLI_CEILINGS_H

#include "case.h"

/* The rate of a few milliseconds' run of the tier's best loop for `kind`, per second. 0 where the
 * tier has no such loop. */
double measure_ceiling(const bevel_context *context, resource kind);

#endif
